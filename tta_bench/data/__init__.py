"""Sites, their images and labels, their validation, and the orders in which their images arrive."""
