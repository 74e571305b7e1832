"""The meaning of each instruction. Importing a module here enters its instructions in the table."""
