-- Returns the time of the server that has KEYS[1]. A proxy passes a script on, but not TIME.

return redis.call('TIME')
