"""Files of tensors, from the wire to the object store and back."""
