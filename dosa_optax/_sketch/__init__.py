"""CountSketches of the moments, their widths, and the blend that reads them."""
