"""Dense linear algebra that does not depend on the objective."""
