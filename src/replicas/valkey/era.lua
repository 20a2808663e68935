-- An era is a time in which the group cannot have lost a write. After a restart from a snapshot or
-- a failover, the data looks sound but may be old. So the hash KEYS[2] records who wrote it, and
-- another writer begins a new era. So does a clock that has gone back, which prolongs all that
-- expires. The first era has no name, since data from before it has none.
local function current_era()
  local has_seen_an_era = table.remove(ARGV) == '1'
  local record = read(KEYS[2])
  -- A server takes a new replication id whenever it starts or is promoted.
  local info = redis.pcall('INFO', 'replication')
  local history = type(info) == 'string' and info:match('master_replid:(%x+)') or ''
  -- Without the permission for INFO, the address of a table tells two processes apart.
  local process = tostring(redis)

  local is_broken
  if not record.name then
    is_broken = has_seen_an_era
  elseif now < (tonumber(record.written) or 0) - SECOND then
    is_broken = true
  elseif history ~= '' and record.history ~= '' then
    is_broken = history ~= record.history
  else
    is_broken = process ~= record.process
  end
  local name = is_broken and string.format('%.0f', now) or record.name or ''
  write(KEYS[2], MONTH, 'name', name, 'history', history, 'process', process, 'written', now)
  return name
end

local era = current_era()
local era_began = tonumber(era) or since

