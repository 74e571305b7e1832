// CK includes this header of ROCm, and uses nothing of it.
