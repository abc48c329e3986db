"""`tightrope serve`: the Open Inference Protocol over HTTP and gRPC. Nothing here is public."""
