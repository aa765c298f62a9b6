"""The baseline methods with which the volume-preserving morph is compared."""
