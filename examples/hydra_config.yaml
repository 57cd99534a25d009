root: runs/hydra
seed: 0
steps: 100
save_every: ${steps}
optimizer:
  _target_: torch.optim.SGD
  lr: 0.1
