"""`minitrain estimate`: will it fit, and what would help?"""
