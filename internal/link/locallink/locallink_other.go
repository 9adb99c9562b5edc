//go:build !linux

// Package locallink is the link between two processes on one Linux host.
package locallink

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/penstock-go/penstock/internal/link"
)

var errPlatform = errors.New("the local link needs Linux")

// Kind is the local link. On this platform it always fails.
var Kind = link.Kind{
	Name:        link.Local,
	NoPlaintext: true,
	Listen:      func(link.Source, link.Options) (link.Listener, error) { return nil, errPlatform },
	Dial: func(context.Context, json.RawMessage, link.Join, link.Ring, link.Options) (link.Receiver, link.Path, error) {
		return nil, link.Path{}, errPlatform
	},
}
