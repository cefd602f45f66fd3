# Files of no known family. These keys also apply wherever a family is silent.
fps: [{attribute: fps}, {attribute: frame_rate}]
texts:
  instruction:
    - {attribute: language_instruction}
    - {attribute: instruction}
    - {array: language_instruction}
    - {array: instruction}
    - {array: language_raw}
    - {attribute: task}
