// Torch's CPU build ships every CUDA header but this generated one, which matters only on Windows.
#pragma once
