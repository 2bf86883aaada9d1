"""A kernel as numbers: sums of products of leaves, on pairs of inputs. It knows no kind of leaf."""
