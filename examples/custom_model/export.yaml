run: runs
experiment:
  parent: pointmap
  child: width${model.width}

model_class: reconstruction:PointMapModel
model:
  patch_size: 4
  width: 16
  depth: 2
