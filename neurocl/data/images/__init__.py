"""Reading one image, and bringing it onto a grid."""
