"""Which of the reference's weights each of the port's is, and in what layout."""
