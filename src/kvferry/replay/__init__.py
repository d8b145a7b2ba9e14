"""`kvferry replay`: how much cache a request trace needs, for one worker or a fleet."""
