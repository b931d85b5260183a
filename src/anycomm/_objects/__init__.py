"""Objects and uneven arrays: calls whose receivers know no sizes in advance."""
