package rdmalink

// For doctor_test.go, which cannot be in this package because doctor imports it.
var (
	TwoSockets = twoSockets
	MockRate   = mockRate
	System     = &system
)
