"""From camera frames to the canvas: layouts, crop, resize and colour jitter."""
