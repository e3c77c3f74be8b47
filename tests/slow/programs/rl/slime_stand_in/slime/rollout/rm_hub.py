async def async_rm(args, sample, **kwargs):
    return await args.custom_rm(args, sample)
