"""From files of chats or text to packed rows of tokens."""
