"""Raw heads: brain masks, bias correction and alignment. These modules need the extra `raw`."""
