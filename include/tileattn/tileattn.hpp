// The whole public interface.
#pragma once

#include "tileattn/attention.hpp"
#include "tileattn/backward.hpp"
#include "tileattn/config.hpp"
#include "tileattn/config_space.hpp"
#include "tileattn/error.hpp"
#include "tileattn/function.hpp"
#include "tileattn/merge.hpp"
#include "tileattn/paged.hpp"
#include "tileattn/precompile.hpp"
#include "tileattn/reserved_sms.hpp"
#include "tileattn/shape.hpp"
#include "tileattn/tune.hpp"
#include "tileattn/view.hpp"
