"""Cases described by keywords, and matrices of them written and checked at scale."""
