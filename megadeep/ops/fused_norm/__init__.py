"""The fused op that ends a sublayer: bias, dropout, residual sum and norm in one pass over memory."""
