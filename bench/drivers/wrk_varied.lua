-- Sends the requests in the file named by the first argument, in turn, and starts over at its end.
-- The file has each request's length on a line, and then the request.
dofile((debug.getinfo(1, "S").source:gsub("^@", ""):gsub("wrk_varied", "wrk")))  -- for `done`

local requests, last, threads = {}, 0, 0

function setup(thread)
  thread:set("number", threads)
  threads = threads + 1
end

function init(args)
  local file = assert(io.open(args[1], "rb"))
  for length in file:lines() do
    requests[#requests + 1] = file:read(tonumber(length))
  end
  file:close()
  -- Threads start far apart, or the server would get each request from all of them at once.
  last = math.floor(#requests * (number * 0.382 % 1))
end

function request()
  last = last % #requests + 1
  return requests[last]
end
