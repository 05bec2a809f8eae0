"""Files and bytes to upright sRGB pixels."""

import numpy as np
from numpy.typing import NDArray

Rgb = NDArray[np.uint8]  # (height, width, 3)
