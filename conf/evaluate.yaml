paths: ???    # a list of run and sweep directories, or a rest mesh followed by posed meshes
out: ???      # the output directory for tables and plots
view:         # the camera of the error maps; null: as in each run's image
  up: null          # x, y, z, -x, -y or -z
  azimuth: null     # degrees around the up axis
  elevation: null   # degrees above the horizon
