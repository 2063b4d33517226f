"""General-purpose widgets and layout helpers. They display strings as plain text, never as markup."""
