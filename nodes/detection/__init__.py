"""What `detections` and `text_boxes` are made of."""
