"""The text reader: PP-OCRv6 finds the lines of print in a picture and reads them."""
