# Human video, with no state or action. To train on hand poses too, extend this recipe and list the parts.
id: 27
instance: cotrain
layout: single
views: {first: 1}
prompt: >-
  A single view video shows that a human {instruction}
