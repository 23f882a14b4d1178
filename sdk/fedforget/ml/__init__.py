"""The mathematics: methods, the audit and what sites compute. No HTTP and no database."""
