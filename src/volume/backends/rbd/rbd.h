#pragma once

#include "volume/sources/ceph/gateway.h"
