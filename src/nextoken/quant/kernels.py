"""The kernels that quantization needs of a back end."""

from typing import Protocol

from nextoken.arrays import Array, Floats
from nextoken.quant.hadamard import ROTATION

BLOCK = ROTATION  # the side of a block: a contiguous square of float32


class Kernels(Protocol):
    """Each runs on the calling thread and sums in one fixed order, so codes never depend on the thread count."""

    def quantize_int8(self, rows: Floats, multipliers: Floats) -> tuple[Array, Floats]:
        """Multiply each channel, rotate, and round to nearest: uint8 codes like `rows`, scales [rows, groups, 1]."""

    def quantize_strip(
        self, codes: Array, scales: Floats, strip: Floats, zero: int, trials: Floats, coefficients: Floats | None
    ) -> None:
        """Rotate and quantize `strip`, which is [group, input, row] and is used up, into `codes` and `scales`.

        A group's scale is its largest weight times the best of `trials`. `coefficients` are those of `ErrorFeedback`.
        """

    def add_matmuls(self, sums: Floats, left: Floats, right: Floats) -> None:
        """sums[r] += Σ left[r, c]ᵀ · right[c], over the blocks c of `right`."""

    def rotated_cholesky(self, hessian: Floats) -> None:
        """Replace H with the upper triangular R for which RᵀR is H rotated. Blocks are indexed [column, row]."""
