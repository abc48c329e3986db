"""What the image ops share: reading files, resampling, warping and video."""
