"""The training objectives. A loss holds weights and state; the shared energies are in `iarap.geometry`."""
