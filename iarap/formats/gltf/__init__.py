"""Reading, deforming and writing glTF 2.0 and GLB files."""
