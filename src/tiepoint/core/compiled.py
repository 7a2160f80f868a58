"""The one way that tight loops are compiled."""

import numba

# Reordering sums lets loops use SIMD; NaN and infinity keep their meaning.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}

kernel = numba.njit(cache=True, nogil=True, fastmath=_FAST_MATH, error_model="numpy")
