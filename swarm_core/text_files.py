"""Text files as editors save them."""


def encoding_of(data: bytes) -> str:
    """Either one drops the byte order mark."""
    return "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
