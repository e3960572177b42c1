"""Tables: their columns, the parsing of text in them, and their encoding as features."""
