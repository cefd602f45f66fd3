# What `cotrain demo` trains on. It renders these datasets beside its copy of this file.
datasets:
  - {path: data/one_arm, embodiment: oxe_droid, weight: 3}
  - {path: data/two_arms, embodiment: yam, weight: 3}
  - {path: data/human, embodiment: mecka_hands, weight: 2}
  - {path: data/lapa, embodiment: mecka_hands, instance: lapa}
  - {path: data/dream, embodiment: yam, instance: dream}
tokenizer: google/umt5-xxl
batch_size: 8
video: {height: 96, width: 160}
