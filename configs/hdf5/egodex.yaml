# EgoDex: human hands. TASK/N.hdf5 holds the poses, and TASK/N.mp4 the pictures.
has: [transforms]
path: "{split}/{task}/{episode}.hdf5"
length_from: transforms/*
ignore: camera/intrinsic
fps: {value: 30}
videos:
  head: "{stem}.mp4"
texts:
  instruction:
    - {attribute: llm_description2, when: {which_llm_description: "2"}}  # the first is then the reverse task
    - {attribute: llm_description}
    - {attribute: description}
