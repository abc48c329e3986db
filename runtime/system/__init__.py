"""What the operating system offers: resident memory, paging, cores and child processes."""
