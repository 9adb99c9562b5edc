// Package stageopts converts the options that a command or the C library has parsed to those of package stages.
package stageopts

import (
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/stages"
)

// Shared returns the options that apply to either end of a stream.
func Shared(v config.Values) (list []stages.Option) {
	requirements := map[string]stages.Option{"zero-copy": stages.RequireZeroCopy(), "encrypted": stages.RequireEncrypted()}
	add(&list, v, config.Require, func(name string) stages.Option { return requirements[name] })
	add(&list, v, config.Link, stages.OverLink)
	add(&list, v, config.Device, stages.Card)
	add(&list, v, config.GIDIndex, stages.GIDIndex)
	add(&list, v, config.TrafficClass, stages.TrafficClass)
	add(&list, v, config.ServiceLevel, stages.ServiceLevel)
	add(&list, v, config.PKey, stages.PKey)
	add(&list, v, config.RDMAMode, stages.RDMAMode)
	add(&list, v, config.Connections, stages.Connections)
	add(&list, v, config.Timeout, stages.Timeout)
	addSwitch(&list, v, config.Plaintext, stages.Plaintext)
	addSwitch(&list, v, config.BusyPoll, stages.BusyPoll)
	return list
}

// Publish returns all the options for [stages.Publish]. Slots and Frames are left for the producer's source.
func Publish(v config.Values) (list []stages.PublishOption) {
	for _, o := range Shared(v) {
		list = append(list, o)
	}
	add(&list, v, config.Wait, stages.WaitFor)
	add(&list, v, config.Listen, stages.Listen)
	add(&list, v, config.Advertise, stages.Advertise)
	add(&list, v, config.Grace, stages.Grace)
	return list
}

// Subscribe returns all the options for [stages.Subscribe].
func Subscribe(v config.Values) (list []stages.SubscribeOption) {
	for _, o := range Shared(v) {
		list = append(list, o)
	}
	policies := map[string]stages.SubscribeOption{"lossless": stages.Lossless(), "drop": stages.Drop(), "latest": stages.Latest()}
	add(&list, v, config.Policy, func(name string) stages.SubscribeOption { return policies[name] })
	add(&list, v, config.Slots, stages.Slots)
	add(&list, v, config.Frames, stages.Frames)
	add(&list, v, config.Group, stages.Group)
	add(&list, v, config.GPU, stages.OnGPU)
	addSwitch(&list, v, config.Follow, stages.Follow)
	addSwitch(&list, v, config.SharedRing, stages.SharedRing)
	return list
}

func add[O, T any](list *[]O, v config.Values, o *config.Option, convert func(T) O) {
	for _, value := range config.All[T](v, o) {
		*list = append(*list, convert(value))
	}
}

func addSwitch[O any](list *[]O, v config.Values, o *config.Option, option func() O) {
	if config.Get[bool](v, o) {
		*list = append(*list, option())
	}
}
