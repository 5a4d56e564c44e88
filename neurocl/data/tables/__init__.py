"""Tables of scans and labels, as spreadsheets save them."""
