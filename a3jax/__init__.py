"""How robust is your image classifier?"""
