"""HTTP/1.1 on asyncio protocols and llhttp. Nothing here knows about engines or routing."""
