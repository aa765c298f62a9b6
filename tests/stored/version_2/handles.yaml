handles:
  - {name: root, select: {vertices: [0, 1, 2, 3]}}
  - name: tip
    select: {points: [[1, 0.15, 0.15], [1, -0.15, 0.15], [1, 0, -0.15]]}
    rotate: {axis: [0, 0, 1], degrees: 20}
    translate: [0, 0.2, 0]
