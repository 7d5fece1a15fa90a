-- The Redis tier's index, which runs in the server so that all clients share it. index.py explains the rules.
-- A record's name ends in "-TENANT.kv".

local action, prefix = ARGV[1], ARGV[2]
local capacity, max_uses, idle_seconds = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local FIRST = 6 -- of the action's own arguments

local records = prefix .. "records" -- name: "size uses depth"
local held = prefix .. "held" -- tenant: bytes
local seen = prefix .. "seen" -- tenant: time of its last use
local now = tonumber(redis.call("TIME")[1])

local function tenant_of(name)
  return string.match(name, "-(%x+)%.kv$")
end

local function ranks_of(tenant)
  return prefix .. "ranks:" .. tenant
end

local function look_up(name)
  local size, uses, depth = string.match(redis.call("HGET", records, name) or "", "(%d+) (%d+) (%d+)")
  return tonumber(size), tonumber(uses), tonumber(depth)
end

local function rank_of(name)
  return tonumber(redis.call("ZSCORE", ranks_of(tenant_of(name)), name))
end

local function tick(amount)
  return redis.call("INCRBY", prefix .. "clock", amount)
end

local function bonus(uses)
  return math.floor(capacity * math.log(math.min(uses, max_uses)) / math.log(2))
end

local function enter(name, size, uses, depth, rank)
  local tenant = tenant_of(name)
  redis.call("HINCRBY", held, tenant, size - (look_up(name) or 0))
  redis.call("HSET", records, name, string.format("%d %d %d", size, uses, depth))
  redis.call("ZADD", ranks_of(tenant), rank, name)
  redis.call("HSET", seen, tenant, now)
end

local function remove(name)
  local tenant, size = tenant_of(name), look_up(name)
  redis.call("DEL", prefix .. name)
  if not size then return end
  redis.call("HDEL", records, name)
  redis.call("ZREM", ranks_of(tenant), name)
  redis.call("HINCRBY", held, tenant, 0 - size)
  if redis.call("EXISTS", ranks_of(tenant)) == 0 then
    redis.call("HDEL", held, tenant)
    redis.call("HDEL", seen, tenant)
  end
end

-- The server's own maxmemory policy may have taken a part of the index. Without it no cap would hold: start afresh.
local function restart_if_torn()
  local tenants, num_ranked = redis.call("HKEYS", held), 0
  for _, tenant in ipairs(tenants) do num_ranked = num_ranked + redis.call("ZCARD", ranks_of(tenant)) end
  local has_clock = redis.call("EXISTS", prefix .. "clock") == 1
  if num_ranked == redis.call("HLEN", records) and (has_clock or num_ranked == 0) then return end
  for _, tenant in ipairs(tenants) do
    for _, name in ipairs(redis.call("ZRANGE", ranks_of(tenant), 0, -1)) do redis.call("DEL", prefix .. name) end
  end
  for _, name in ipairs(redis.call("HKEYS", records)) do redis.call("DEL", prefix .. name, ranks_of(tenant_of(name))) end
  for _, tenant in ipairs(tenants) do redis.call("DEL", ranks_of(tenant)) end
  redis.call("DEL", records, held, seen)
end

-- Nothing, if the cap holds.
local function next_victim()
  local holdings, tenants, total, num_active = redis.call("HGETALL", held), {}, 0, 0
  for i = 1, #holdings, 2 do
    local is_idle = (tonumber(redis.call("HGET", seen, holdings[i])) or 0) < now - idle_seconds
    tenants[#tenants + 1] = { name = holdings[i], bytes = tonumber(holdings[i + 1]), is_idle = is_idle }
    total, num_active = total + tenants[#tenants].bytes, num_active + (is_idle and 0 or 1)
  end
  if total <= capacity then return nil end
  local victim, lowest = nil, math.huge
  for _, tenant in ipairs(tenants) do
    if tenant.is_idle or tenant.bytes * num_active > capacity then
      local first = redis.call("ZRANGE", ranks_of(tenant.name), 0, 0, "WITHSCORES")
      if first[1] and tonumber(first[2]) < lowest then victim, lowest = first[1], tonumber(first[2]) end
    end
  end
  return victim
end

restart_if_torn()
if action == "admit" then
  for i = FIRST, #ARGV, 5 do
    local name, size, depth, parent = ARGV[i], tonumber(ARGV[i + 1]), tonumber(ARGV[i + 2]), ARGV[i + 4]
    local uses = math.max(tonumber(ARGV[i + 3]), select(2, look_up(name)) or 1)
    local rank = math.max(rank_of(name) or 0, tick(size) + bonus(uses) - depth)
    if parent ~= "" then
      local parent_rank = rank_of(parent)
      rank = parent_rank and math.min(rank, parent_rank - 1) or rank - depth * size
    end
    enter(name, size, uses, depth, rank)
  end
  local num_evicted = 0
  for victim in next_victim do
    remove(victim)
    num_evicted = num_evicted + 1
  end
  return num_evicted
elseif action == "touch" then
  local clock = tick(#ARGV - FIRST + 1)
  for i = FIRST, #ARGV do
    local size, uses, depth = look_up(ARGV[i])
    if size then enter(ARGV[i], size, uses + 1, depth, clock + bonus(uses + 1) - depth) end
  end
elseif action == "remove" then
  for i = FIRST, #ARGV do remove(ARGV[i]) end
end
return 0
