"""The directory of servers, and the choice of a route through them."""
