"""Local patch meshing of level sets, and the energies that are defined on patches."""
