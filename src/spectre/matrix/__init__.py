"""Design matrices: the centered and weighted `X`, in each kind of storage."""
